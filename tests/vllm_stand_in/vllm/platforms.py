"""The stand-in claims that a CPU can sleep. The real vLLM says that only of a GPU."""

from types import SimpleNamespace

current_platform = SimpleNamespace(device_type="cpu", is_sleep_mode_available=lambda: True)
