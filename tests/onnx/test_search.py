"""Random graphs against ONNX Runtime. conformance/onnx_search.py runs many more."""

import pytest

from tests.support.onnx_search import search

BATCHES = 4


@pytest.mark.parametrize("batch", range(BATCHES))
@pytest.mark.parametrize(("device", "seeds"), [("cpu", range(240)), ("reference", range(240, 400))])
def test_random_graphs_agree_with_onnx_runtime(device, seeds, batch):
    findings = {seed: search(seed, device) for seed in seeds[batch::BATCHES]}
    assert {seed: problem for seed, problem in findings.items() if problem} == {}
