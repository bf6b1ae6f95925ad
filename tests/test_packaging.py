"""An editable install finds files that a wheel would leave out, so setup.cfg is compared with the tree."""

from configparser import ConfigParser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_takes_every_module_and_data_file():
    config = ConfigParser()
    config.read(ROOT / "setup.cfg")
    shipped = set()
    for package in config["options"]["packages"].split():
        name = package.removeprefix("patchkit.")
        directory = ROOT / (name if name in ("cards", "schemas") else package.replace(".", "/"))
        for pattern in ("*.py", *config["options.package_data"].get(package, "").split()):
            shipped |= set(directory.glob(pattern))
    present = [*(ROOT / "patchkit").rglob("*"), *(ROOT / "cards").iterdir(), *(ROOT / "schemas").iterdir()]
    assert {path for path in present if path.is_file() and path.suffix != ".pyc" and path.name[0] != "."} == shipped
