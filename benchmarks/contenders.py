"""Who is measured, and how."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    library: str
    quantization: str | None = None
    compiled: bool = False
    slow: bool = False  # On a GPU, one timed call is enough.
    max_new_tokens: int | None = None


CONTENDERS = {
    "dsplugin": Contender("dsplugin"),
    "dsplugin-int8": Contender("dsplugin", "int8"),
    "dsplugin-nf4": Contender("dsplugin", "nf4"),
    "transformers": Contender("transformers", slow=True),
    "transformers-compiled": Contender("transformers", compiled=True),
    "bitsandbytes-int8": Contender("transformers", "int8", slow=True, max_new_tokens=32),
    "bitsandbytes-nf4": Contender("transformers", "nf4", slow=True, max_new_tokens=32),
    "deepspeed": Contender("deepspeed", slow=True),
}
