import workbench as wb
from workbench.backends.cuda.device import Device


def test_the_checker_judges_functions_of_gpu_arrays(gpu):
    def without_window(q, k, v, window, **options):
        return wb.flash_attention(q, k, v, **options)

    assert (check := wb.check_attention(wb.flash_attention, device="cuda")).passed, check
    check = wb.check_attention(without_window, device="cuda", only=lambda case: case.k_len <= 40 and case.window)
    assert check.smallest_failure.case.k_len == 2


def test_the_timer_uses_the_gpus_roof(gpu, monkeypatch):
    monkeypatch.setattr(Device, "roof", lambda _: (1e12, 1e14))
    times = wb.time_attention(wb.flash_attention, [8], heads=1, device="cuda", repetitions=1)
    assert (times.roof.device, times.roof.float_ops_per_second, len(times.table)) == (Device().name, 1e14, 1)
