"""Picks the dependencies from PADDLE_EMBODIED_INSTALL: cpu (the default), gpu, own-paddle, onnx or client."""

import os

from setuptools import find_packages, setup

CLIENT = [
    "numpy>=1.24,<2.4",
    "pyyaml>=6,<7",
    "opencv-python-headless>=4.8,<6",
    "av>=15,<19",
    "websockets>=15,<18",
    "msgpack>=1,<2",
    "jinja2>=3.1.6,<4",
    "tqdm>=4.66,<5",
    "pillow>=10.1,<14",
    "typing_extensions>=4.4,<5",
    "scipy>=1.10,<2",  # RoboTwin pins 1.10
    "pyarrow>=17,<28",
    "filelock>=3.13,<5",
]
SERVING = [
    *CLIENT,
    "safetensors>=0.5,<0.9",
    "ml_dtypes>=0.4,<0.8",
    "tokenizers>=0.21,<1",
    "huggingface_hub>=0.34,<3",
    "pyzmq>=25,<28",
    "h5py>=3.10,<4",  # these two are for open-loop evaluation
    "matplotlib>=3.7,<4",
]
TRAINING = [
    *SERVING,
    "setuptools",  # Paddle imports it without declaring it
    "visualdl>=2.5.3,<3",
    "psutil>=5.9,<8",
    "ftfy>=6.1,<7",
    "highspy>=1.9,<2",
]
FLAVOURS = {
    "cpu": [*TRAINING, "paddlepaddle>=3.3.1,<3.4"],
    "gpu": [*TRAINING, "paddlepaddle-gpu>=3.3.1,<3.4"],
    "own-paddle": TRAINING,  # beside a build of Paddle for XPU, ROCm or a plug-in device
    "onnx": [*SERVING, "onnxruntime>=1.19,<2"],
    "client": CLIENT,
}

flavour = os.environ.get("PADDLE_EMBODIED_INSTALL") or "cpu"
if flavour not in FLAVOURS:
    raise SystemExit(f"PADDLE_EMBODIED_INSTALL={flavour} is unknown. Use one of: {', '.join(FLAVOURS)}.")

setup(
    install_requires=FLAVOURS[flavour],
    python_requires=">=3.10" if flavour in ("client", "onnx") else ">=3.11",  # robots' computers and RoboTwin have 3.10
    packages=[*find_packages(include=["paddle_embodied*"]), "paddle_embodied.configs"],
    package_dir={"paddle_embodied.configs": "configs"},
    package_data={"": ["*.yaml", "*.txt", "*.html", "csrc/*", "py.typed"]},
)
