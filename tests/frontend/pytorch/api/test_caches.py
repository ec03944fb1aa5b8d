"""Each cache of transformers decodes with a fixed number of captures."""

import pytest
import torch
import transformers

import shardfuse as sf
from tests.frontend.pytorch.architectures import ARCHITECTURES, plan_for, tiny
from tests.frontend.pytorch.one_device import whole
from tests.frontend.pytorch.ranks import captures, on_ranks

exhaustive = pytest.mark.exhaustive
STATIC = {"cache_implementation": "static"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Mistral", {}),
        *(
            pytest.param(name, options, marks=exhaustive, id=f"{name} {options}")
            for name, options in [
                *((name, {}) for name in ("Llama", "Gemma2", "Bart", "Mamba", "Jamba", "Lfm2")),
                *((name, STATIC) for name in ("Llama", "Mistral", "Bart", "Lfm2")),
                ("Mistral", {"num_beams": 2}),
            ]
        ),
    ],
)
def test_late_tokens_need_no_capture(name, options):
    model, inputs = tiny(name), ARCHITECTURES[name].inputs()
    options = options | {"min_new_tokens": 20, "max_new_tokens": 20, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    prompt = inputs["input_ids"][:1, :3]
    expected = model.generate(prompt, **options)

    @on_ranks(2)
    def generate():
        parallel = sf.parallelize(model, sf.DeviceMesh([0, 1], ["tp"]), plan_for(model))
        counts = []

        def count(ids, scores):
            counts.append(captures(parallel.forward))
            return scores

        watch = transformers.LogitsProcessorList([count])
        found = parallel.generate(prompt, **options, logits_processor=watch)
        torch.testing.assert_close(whole(found.sequences), expected.sequences)
        torch.testing.assert_close(whole(found.logits), whole(expected.logits))
        assert counts[-10] == counts[-1] <= 6, counts

    generate()
