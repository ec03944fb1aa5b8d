"""architecture.md shows the real tree and real dumps, and the programs in training.md run."""

import re

import pytest

from tests.launchers import ROOT, launch, succeeded

PAGE = (ROOT / "docs/architecture.md").read_text()


def blocks(language, page=PAGE):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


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


TRAINING = (ROOT / "docs/training.md").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("place", "tolerance"), [(0, 2e-4), (1, 0.03)], ids=["ddp", "fsdp2"])
def test_a_script_trains_alike_before_and_after_its_changes(tmp_path, place, tolerance):
    lines, losses = blocks("diff", TRAINING)[place].splitlines(), []
    for dropped in "+-":
        (folder := tmp_path / dropped).mkdir()
        script = "\n".join(line[1:] for line in lines if not line.startswith(dropped))
        (folder / "train.py").write_text(script)
        output = succeeded(launch("torchrun", 2, "train.py", cwd=folder))
        losses.append(list(map(float, re.findall(r"^loss (\S+)", output, re.MULTILINE))))
    assert len(losses[0]) == 4 and losses[1] == pytest.approx(losses[0], abs=tolerance)


@pytest.mark.exhaustive
def test_the_rest_of_the_page_on_training_runs(tmp_path):
    (script := tmp_path / "page.py").write_text("\n".join(blocks("python", TRAINING)))
    succeeded(job := launch("mpirun", 4, script))
    assert "op by op" not in job.stderr
