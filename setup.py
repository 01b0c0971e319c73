"""Package metadata. Tool settings are in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="optfactory",
    version="0.3.0",
    description="One ready PyTorch optimizer from a YAML block and a model",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["optfactory", "optfactory.*"]),
    package_data={"optfactory": ["py.typed"]},
    python_requires=">=3.10",
    install_requires=[
        "torch>=2.6",
        "omegaconf>=2.3",
        "PyYAML>=6",
        "rich>=13",
        "numba>=0.60",
        "numpy",
        "charset-normalizer>=3.3",
    ],
    extras_require={
        # Composer holds torch below 2.7.1, so it can never be a requirement. It is published under two
        # names with the same files, and this is the one that llm-foundry installs.
        "composer": ["mosaicml>=0.32.1"],
        "hf": ["transformers>=4.51", "accelerate>=1.1"],
        "lightning": ["lightning>=2.5"],
        "plot": ["matplotlib>=3.9"],
        # The adapter follows how each release builds its optimizer.
        "torchtitan": ["torchtitan>=0.3,<0.5"],
    },
    entry_points={
        "console_scripts": ["optfactory = optfactory._cli:main"],
        "llmfoundry_algorithms": ["optfactory = optfactory.integrations._foundry:OptfactoryBuilder"],
        # llm-foundry insists on a scheduler. This one leaves the rates to the optimizer block's schedule.
        "llmfoundry_schedulers": ["optfactory = composer.optim:ConstantScheduler"],
    },
    classifiers=[
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
