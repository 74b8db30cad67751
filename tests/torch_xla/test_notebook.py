import pytest

from tests import test_notebooks


@pytest.mark.timeout(1500)
def test_the_pytorch_notebook(tmp_path, monkeypatch):
    test_notebooks.test_notebook(test_notebooks.PYTORCH, tmp_path, monkeypatch)
