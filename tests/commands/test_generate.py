"""`shardfuse generate`."""

import pytest
import tokenizers
import transformers

from shardfuse.__main__ import main
from tests.frontend.pytorch.architectures import WORDS, tiny
from tests.launchers import launch, succeeded


@pytest.fixture
def folder(tmp_path):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "w4 {{ messages[0].content }} w5"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    for part in tiny("Llama"), tokenizer:
        part.save_pretrained(tmp_path)
    return tmp_path


def answer(name, text, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return tokenizer.decode(model.generate(ids, max_new_tokens=count)[0, ids.shape[1] :])


def test_it_answers_in_the_models_chat_template(folder, capsys):
    assert main(["generate", str(folder), "w7 w9", "--max-tokens", "1"]) == 0
    assert capsys.readouterr().out.strip() == answer(folder, "w4 w7 w9 w5", 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_two_ranks_print_one_answer(folder, launcher):
    options = ("-n", 2, "--max-tokens", 6, "--raw", "--launcher", launcher)
    job = launch("python", 1, "-m", "shardfuse", "generate", folder, "w7 w9", *options)
    assert succeeded(job).strip() == answer(folder, "w7 w9", 6)


@pytest.mark.parametrize(
    ("where", "prompt", "cause"),
    [("absent", "w7", "cannot load"), ("", "", "is empty"), ("", "w7 " * 64, "shorten it")],
)
def test_bad_input(folder, capsys, where, prompt, cause):
    with pytest.raises(SystemExit, match="1"):
        main(["generate", str(folder / where), prompt, "--raw"])
    assert cause in capsys.readouterr().err
