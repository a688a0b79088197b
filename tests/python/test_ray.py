"""The code of docs/ray.md, on a local Ray with two workers, against one process."""

import os
import re
import subprocess
import sys

import pytest

from conftest import ROOT

START = """
import ray
from ray import serve
ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
serve.start(proxy_location="Disabled")
"""
COMPARE = """
import numpy as np
assert sorted(row["text"] for row in rows) == sorted(texts)
for row in rows:
    np.testing.assert_allclose(row["vector"], embedder.encode(row["text"]), atol=1e-4)
    assert row["next"] == llm.generate(row["text"], max_new_tokens=3, temperature=0)
assert answer == llm.chat("What is the capital of France?", max_new_tokens=7, temperature=0)
assert "Paris" in answer
serve.shutdown()
"""


@pytest.mark.slow
def test_the_page_equals_one_process(tmp_path, monkeypatch):
    pytest.importorskip("ray.serve", reason="Ray is optional")
    from huggingface_hub.constants import HF_HUB_CACHE

    monkeypatch.delenv("ALLOW_CPU_VULKAN")  # the page takes the default device
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "ray.md").read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join([START, *blocks, COMPARE]))
    # Ray stays on loopback. Without this file it asks the clouds' metadata addresses where it runs, even with
    # its usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    local = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    paths = {"PYTHONPATH": str(ROOT / "python"), "HF_HUB_CACHE": HF_HUB_CACHE}
    subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=os.environ | local | paths, check=True, timeout=900
    )
