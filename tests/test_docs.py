"""architecture.md shows the real tree, and the real dumps of its program."""

import re

from tests.launchers import ROOT, launch, succeeded

PAGE = (ROOT / "docs/architecture.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def pattern(excerpt):
    """`...` stands for any lines if it is alone on its line, and otherwise for part of a line."""
    return "".join(
        r"(?:.*\n)*?" if line == "...\n" else ".*".join(map(re.escape, line.split("...")))
        for line in excerpt.splitlines(keepends=True)
    )


def test_the_dumps_are_real(tmp_path):
    (program,) = blocks("python")
    (script := tmp_path / "mlp.py").write_text(program)
    excerpts = {block.split()[1]: block for block in blocks("text") if block.startswith("=====")}
    assert len(excerpts) == 9
    flags = {"NVFUSER_DUMP": ",".join(excerpts), "SHARDFUSE_DUMP_DIR": tmp_path}
    succeeded(launch("mpirun", 2, script, **flags))
    dumps = re.split(r"^(?======)", (tmp_path / "rank0.txt").read_text(), flags=re.MULTILINE)
    for name, excerpt in excerpts.items():
        first = next(dump for dump in dumps if dump.startswith(f"===== {name} "))
        assert re.match(pattern(excerpt), first), f"{name} is now:\n{first}"


def test_the_folders_and_files_exist():
    paths, layer = re.findall(r"`(\w+/[\w/.]*)`", PAGE), ""
    for indent, name in re.findall(r"^( *)([\w/.]+)", blocks("text")[0], re.MULTILINE):
        layer = layer if indent else name
        paths.append(layer + name if indent else name)
    assert len(paths) > 40
    assert [path for path in paths if not (ROOT / path).exists()] == []
