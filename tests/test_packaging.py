import tomllib

from tests.launchers import ROOT


def test_an_installed_copy_has_every_package():
    """An editable one finds them all, so no other test would miss one."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in listed["package-dir"].items()
        for path in (ROOT / folder).rglob("__init__.py")
    }
    assert found == set(listed["packages"])
