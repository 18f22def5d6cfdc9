import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
(VERSION,) = re.findall(r'__version__ = "(.+)"', (HERE / "optimum_gaudi" / "version.py").read_text())
EXTRAS = {
    "datasets": ["datasets>=3"],
    "dask": ["distributed>=2025.1"],
    "kenlm": ["flashlight-text; python_version < '3.13' and platform_machine == 'x86_64'"],
    "lora": ["peft>=0.15"],
    "plot": ["matplotlib"],
    "s3": ["s3fs"],
    "serve": [
        "fastapi>=0.115",
        "langcodes>=3.4",
        "prometheus-client",
        "python-multipart>=0.0.18",
        "uvicorn>=0.35",
        "websockets>=15",
    ],
    "tensorboard": ["tensorboard"],
}
TEST = [
    *(package for extra in EXTRAS.values() for package in extra),
    "charset-normalizer",  # Earlier releases need it, and tests run them from the history.
    "httpx2",
    "hypothesis",
    "lhotse",
    "moto[s3]",
    "flask",  # For moto's server, as is the next.
    "flask-cors",
    "openai",
    "playwright",
    "praat-parselmouth",
    "pytest",
    "pytest-xdist",
    "scipy",
    "webdataset",
]

setup(
    name="optimum-gaudi",
    version=VERSION,
    description="Hugging Face speech models on static graphs, for Intel Gaudi, CUDA and the CPU",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["optimum_gaudi", "optimum_gaudi.*"]),
    package_data={"optimum_gaudi": ["py.typed", "server/page.html"]},
    python_requires=">=3.10",
    install_requires=[
        # "a0" admits a Gaudi image's own build, such as 2.6.0a0+git..., which pip would otherwise replace.
        "torch>=2.6.0a0",
        "transformers>=4.55",
        "accelerate>=1.7",
        "av>=17",
        "braceexpand",
        "chardet>=7.8",
        "filelock>=3.21",
        "fsspec>=2024.2",
        "huggingface_hub",
        "jiwer>=4",
        "numpy>=1.23",
        "packaging",
        "rapidfuzz>=3.9",
        "regex",
        "safetensors",
        "silero-vad>=6.3",
        "soundfile>=0.12.1",
        "soxr>=0.3.7",
        "tqdm",
    ],
    extras_require=EXTRAS
    | {
        "benchmark": ["faster-whisper", "nncf", "onnx", "onnx-asr", "onnxruntime", "openvino"],
        "test": TEST,
        "dev": [*TEST, "import-linter", "mypy", "ruff", "types-tqdm"],
    },
    entry_points={"console_scripts": ["optimum-gaudi = optimum_gaudi.cli:main"]},
)
