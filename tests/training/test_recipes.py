import pytest

from vlachunk import VlachunkError
from vlachunk.files import bundled
from vlachunk.training.recipe import load_recipe

TEXT = bundled("configs", "conveyor.yaml").read_text()


def load(tmp_path, content):
    (tmp_path / "recipe.yaml").write_bytes(content)
    return load_recipe(str(tmp_path / "recipe.yaml"))


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("0.002", "2e-3").encode(),
        TEXT.replace("255", '"255"').encode(),
        TEXT.replace("chunk_steps: 12", "chunk_steps: 012").encode(),
    ],
    ids=["bom-crlf", "utf-16", "exponent", "quoted", "leading-zero"],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, content):
    assert content != TEXT.encode()
    assert load(tmp_path, content) == load_recipe("conveyor")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT.replace("chunk_steps", "chunk_step"), "'chunk_step'. Did you mean 'chunk_steps'"),
        (TEXT.replace("  bins: 255", "  bins: 255\n  bins: 3"), 'duplicate key "bins".* on line'),
        (TEXT.replace("0.002", "fast"), r"train\.encoder\.learning_rate.*'fast'"),
        (TEXT.replace("heads: 4", "heads: 5"), "multiple"),
        ("", "collect: Field required"),
        ("a: [", "Cannot read"),
        ("#" * 200_000, "too large"),
    ],
    ids=["misspelt", "repeated", "not-a-number", "heads", "empty", "not-yaml", "huge"],
)
def test_a_bad_recipe_names_the_cause(tmp_path, text, cause):
    with pytest.raises(VlachunkError, match=cause):
        load(tmp_path, text.encode())
