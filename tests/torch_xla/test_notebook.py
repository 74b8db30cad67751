import pytest

from tests.support.notebooks import check_notebook


@pytest.mark.timeout(1500)
def test_the_pytorch_notebook(tmp_path, monkeypatch):
    expected = [r"h\.\{0-5\}\.attn", "distilgpt2: finished", r"Loss on the text: 4\.\d+ before, [0-3]\.\d+ after"]
    check_notebook("06-pytorch", expected, tmp_path, monkeypatch)
