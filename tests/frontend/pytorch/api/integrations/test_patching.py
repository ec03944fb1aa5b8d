import importlib
import sys

from shardfuse.frontend.pytorch.api.integrations.patching import patch_when_imported


def test_a_class_is_patched_once_whenever_it_is_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    methods = {"add": lambda stock, _, x: 10 * stock(x), "absent": print}
    for name in ("imported_early", "imported_late"):
        (tmp_path / f"{name}.py").write_text("class Adder:\n  def add(self, x): return x + 1\n")
    importlib.import_module("imported_early")
    for name in ("imported_early", "imported_late") * 2:
        patch_when_imported(name, "Adder", methods)
    assert "imported_late" not in sys.modules
    for name in ("imported_early", "imported_late"):
        assert importlib.import_module(name).Adder().add(1) == 20
