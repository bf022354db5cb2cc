"""Build the package from the facts in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

root = Path(__file__).parent
parser = ConfigParser()
parser.read(root / "settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    description=settings["description"],
    long_description=(root / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=settings["keywords"].split(),
    license_expression=settings["license"],
    packages=find_packages(include=["proteinkappa*"]),
    package_data={"proteinkappa": ["py.typed"]},
    install_requires=settings["requirements"].split(),
    extras_require={name: settings[f"{name}_requirements"].split() for name in ("dev", "onnx")},
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["proteinkappa=proteinkappa._modidx:d"],
    },
)
