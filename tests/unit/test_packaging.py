import tomllib

from tests.support.spark import ROOT


def test_every_package_goes_into_the_wheel():
    """They are listed by hand, since `models` is renamed, and a checkout hides an omission."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([name, *path.parent.relative_to(ROOT / folder).parts])
        for name, folder in settings["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])
