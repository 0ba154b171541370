"""How near a measured speed comes to what the machine's memory and arithmetic allow."""

from benchmarks.harness import Bench, Engine
from benchmarks.report import Table

_PROBE = Engine("machine", "machine:Machine")
_BYTES = {"fp32": 4, "int8": 1, "int4": 0.5}  # of a weight
_TOKEN_TABLES, _OTHER_TABLES = ("embed_tokens", "wte"), ("wpe", "embed_positions", "lm_head")
_FRAMES = 1500  # of a Whisper window


class Limits:
    """Least times. They count only products with weights and Whisper's attention, and assume one token a step."""

    def __init__(self, bench: Bench, model: str) -> None:
        with bench.start(_PROBE, model) as probe:
            self._rates, self._sizes = probe.call("rates").value, probe.call("shapes").value
        self._head = sum(size for name, size in self._sizes.items() if any(part in name for part in _TOKEN_TABLES))
        self._body = self._layers("")

    def generating(self, precision: str, streams: int, prompt_tokens: float, new_tokens: int) -> float:
        """Each step must read every weight, and must multiply by them; the slower of the two counts."""

        def step(tokens: float) -> float:
            operations = 2 * streams * (tokens * self._body + self._head)
            size = (self._body + self._head) * _BYTES[precision]
            return max(size / self._rates["bytes"], operations / self._rate(precision))

        return step(prompt_tokens) + (new_tokens - 1) * step(1)

    def encoding(self, precision: str, windows: int) -> float:
        """Whisper's encoder alone. Its attention is in fp32 in every precision."""
        widths = [size**0.5 for name, size in self._sizes.items() if "encoder.layers" in name and "q_proj" in name]
        linear, attention = 2 * _FRAMES * self._layers("encoder.layers"), 4 * _FRAMES**2 * sum(widths)
        return windows * (linear / self._rate(precision) + attention / self._rates["fp32"])

    def table(self, columns: list[str]) -> Table:
        read, floats, integers = (self._rates[kind] / 1e9 for kind in ("bytes", "fp32", "int8"))
        rates = f"{read:.0f} GB/s from memory, {floats:.0f} GFLOP/s in fp32 and {integers:.0f} GOP/s in int8"
        return Table(f"Share of the machine's limit, which was {rates}.", dict.fromkeys(columns, ".0%"))

    def _rate(self, precision: str) -> float:
        return max(self._rates["fp32"], 0 if precision == "fp32" else self._rates["int8"])

    def _layers(self, within: str) -> int:
        tables = _TOKEN_TABLES + _OTHER_TABLES
        return sum(n for name, n in self._sizes.items() if within in name and not any(part in name for part in tables))
