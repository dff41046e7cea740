"""PaddleNLP's Trainer fine-tunes a language model at stage 3, on uneven texts. It needs the [paddlenlp] extra.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/auto_dp/paddlenlp_trainer.py OUTPUT_DIR

Each rank pads only its own batch, and the loss is the mean over all ranks' tokens. So any number of ranks that divides
the batch of 8 gives the same model.
"""

import sys

import numpy as np
import paddle
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import Qwen2Config, Qwen2ForCausalLM

import paddle_embodied.distributed as dist

BATCH_SIZE, VOCABULARY, IGNORED = 8, 64, -100


class AutoDPTrainer(Trainer):
    def _wrap_model(self, model, training=True):
        """Auto-DP takes the place of paddle.DataParallel. The Trainer goes on using its own optimizer object."""
        if training:
            dist.shard_optimizer(self.optimizer, dist.ShardingStage3())
        return model

    def _get_train_sampler(self):
        """Lists whole batches, which auto-DP splits over the ranks."""
        return paddle.io.BatchSampler(self.train_dataset, shuffle=True, batch_size=BATCH_SIZE)

    def compute_loss(self, model, inputs, return_outputs=False):
        outputs = model(input_ids=inputs["input_ids"], return_dict=True)
        labels = inputs["labels"]
        summed = paddle.nn.functional.cross_entropy(outputs.logits, labels, ignore_index=IGNORED, reduction="sum")
        loss = dist.global_mean(summed, (labels != IGNORED).sum())
        return (loss, outputs) if return_outputs else loss

    def save_model(self, *args, **kwargs):
        """Rank 0 writes the model. The other ranks wait here, where they can give it their shards."""
        super().save_model(*args, **kwargs)
        dist.barrier()


class Counting(paddle.io.Dataset):
    """Texts that count upwards from a random token."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        return (rng.integers(VOCABULARY) + np.arange(rng.integers(4, 33))) % VOCABULARY


def pad(texts):
    longest = max(map(len, texts))
    tokens = np.stack([np.pad(text, (0, longest - len(text)), constant_values=IGNORED) for text in texts])
    return {"input_ids": tokens[:, :-1].clip(min=0), "labels": tokens[:, 1:]}


if __name__ == "__main__":
    dist.enable_auto_dp(loss="mean")  # so that each rank loads and pads only its own texts
    paddle.seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
    arguments = TrainingArguments(
        output_dir=sys.argv[1],
        device=paddle.get_device().partition(":")[0],
        per_device_train_batch_size=BATCH_SIZE // dist.get_world_size(),
        max_steps=20,
        learning_rate=0.005,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = AutoDPTrainer(model=model, args=arguments, train_dataset=Counting(), data_collator=pad)
    trainer.train()
    trainer.save_model()
