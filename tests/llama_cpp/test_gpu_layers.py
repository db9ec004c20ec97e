import pytest
import tiny

import workbench as wb
from workbench.llama_cpp.gpu_layers import convert_from_ngl, convert_to_ngl


@pytest.mark.parametrize(
    ("n_mtp_layers", "expected_ngl", "expected_blocks"),
    [(0, [0, 2, 5, 6, 7, 999], [0, 0, 1, 3, 6, 6]), (2, [0, 4, 7, 7, 7, 999], [0, 0, 0, 1, 4, 4])],
)
def test_ngl_counts_the_output_and_mtp_layers(tmp_path, n_mtp_layers, expected_ngl, expected_blocks):
    model = wb.load(tiny.llama(tmp_path / "m.gguf", layers=6, metadata={"nextn_predict_layers": n_mtp_layers}))
    assert [convert_to_ngl(model, count) for count in (0, 1, 4, 5, 6, 999)] == expected_ngl
    assert [convert_from_ngl(model, ngl) for ngl in (0, 1, 2, 4, 7, 999)] == expected_blocks
