"""For `tools/benchmarks/smolvlm2_parity.py`: runs the real SmolVLM2 on FOLDER/rows.jsonl, into FOLDER/N.npz."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from chat_inputs import SMOLVLM2, inputs, open_processor


@torch.no_grad()
def main(folder: Path, longest_edge: int, new_tokens: int) -> None:
    processor = open_processor(SMOLVLM2, "pil")
    processor.image_processor.size.longest_edge = longest_edge
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32).eval()
    states: list[torch.Tensor] = []
    model.model.text_model.norm.register_forward_hook(lambda _, __, output: states.append(output[0]))
    for number, line in enumerate((folder / "rows.jsonl").read_text().splitlines()):
        states.clear()
        prompt = inputs(processor, json.loads(line), -1)
        tokens = model.generate(**prompt, max_new_tokens=new_tokens, do_sample=False, use_cache=True)[0]
        text = processor.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        np.savez(folder / f"{number}.npz", logits=model.lm_head(torch.cat(states)).numpy(), text=text)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
