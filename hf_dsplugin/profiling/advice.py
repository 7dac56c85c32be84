"""What to do about a profile, in plain words."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from hf_dsplugin.profiling.accounting import PARTS, Spent
from hf_dsplugin.profiling.report import RankProfile
from hf_dsplugin.sharding.memory import size_text

# Shares of a phase from which a part is worth a remark.
_NOTABLE = {"waiting": 0.15, "transfer": 0.25, "host": 0.4}
_SMALL_MESSAGE = 256 << 10  # below this, a link's latency counts for more than its bandwidth
_NEAR_THE_LIMIT = 0.6
_WORTHWHILE = 1.15
_DOING = {"decode": "decoding", "prefill": "prefill", "load": "loading", "other": "the time"}


def advise(ranks: Sequence[RankProfile]) -> list[str]:
    """About decoding, if there was any; else about the prompts, or the load."""
    phase = next(phase for phase in _DOING if any(phase in rank.phases for rank in ranks))
    ranks = [rank for rank in ranks if phase in rank.phases]
    spent = [rank.phases[phase] for rank in ranks]
    shares = {part: sum(getattr(own, part) for own in spent) / sum(own.wall for own in spent) for part in PARTS}
    first, doing = ranks[0], _DOING[phase]
    if any(rank.shares_gpu for rank in ranks):
        return ["These ranks take turns on one GPU, which shows as waiting and transfer. Give each rank its own."]

    advice = [*_slowest_rank(ranks, spent, doing)]
    if shares["transfer"] >= _NOTABLE["transfer"]:
        advice.append(f"Transfers take {shares['transfer']:.0%} of {doing}. {_about_transfers(first, spent[0])}")
    if shares["host"] >= _NOTABLE["host"]:
        advice.append(f"The host takes {shares['host']:.0%} of {doing}. {_about_the_host(first, phase)}")
    if first.model and first.decoding and (reached := first.decoding["bandwidth_share"]) >= _NEAR_THE_LIMIT:
        fewer_bytes = "" if first.model.quantized else ", and int8 weights are fewer bytes to read"
        advice.append(
            f"Decoding reads weights at {reached:.0%} of the memory's bandwidth, which is its limit. "
            f"A larger batch gets more tokens from the same reading{fewer_bytes}."
        )
    if phase in ("decode", "prefill"):
        advice += _replicas(ranks, min(spent, key=lambda own: own.waiting))
    return advice or [f"Computation takes {shares['compute']:.0%} of {doing}, and no other part stands out."]


def _slowest_rank(ranks: Sequence[RankProfile], spent: Sequence[Spent], doing: str) -> Iterator[str]:
    slowest = min(range(len(ranks)), key=lambda index: spent[index].waiting)
    others = [own for index, own in enumerate(spent) if index != slowest]
    if not others or (waiting := fmean(own.waiting / own.wall for own in others)) < _NOTABLE["waiting"]:
        return
    if spent[slowest].waiting > fmean(own.waiting for own in others) / 2:
        yield f"The ranks wait for each other in turn, for {waiting:.0%} of {doing}. Do other jobs share their cores?"
        return
    extra = {part: getattr(spent[slowest], part) - fmean(getattr(own, part) for own in others) for part in PARTS}
    cause = (
        "It computes for longer: it has more heads, or a slower or busier device."
        if extra["compute"] > extra["host"]
        else "Its host is slower: look at its callbacks, its disk and other jobs on its cores."
    )
    yield f"The others wait for rank {ranks[slowest].rank} for {waiting:.0%} of {doing}. {cause}"


def _about_transfers(rank: RankProfile, spent: Spent) -> str:
    if not spent.forwards or not spent.collectives or (rank.model and rank.model.paged):
        if rank.model and rank.model.paged and spent.forwards:
            return "Weights that don't fit are fetched for every step: quantize them, or use a larger batch."
        return "They are bound by the link to the device, whose lanes `hf-dsplugin doctor` shows."
    size = spent.collective_bytes / spent.collectives
    each = (
        f"A step has {spent.collectives / spent.forwards:.0f} collectives, on average of {size_text(size)} and "
        f"{spent.transfer / spent.collectives * 1e6:,.0f} µs."
    )
    if size < _SMALL_MESSAGE:
        return f"{each} So small, they cost the link's latency, which is normal: a larger batch shares that cost."
    return f"{each} So large, they are bound by the link's bandwidth, which `hf-dsplugin doctor` measures."


def _about_the_host(rank: RankProfile, phase: str) -> str:
    if phase == "load":
        return "That is building the model, and downloading and reading its files."
    if phase == "other":
        return "The block held no load, forward or generate call."
    if phase == "decode" and rank.own_forward:
        return "The model's own forward ran: `hf_dsplugin.why_not_fast` says what kept it off the fast path."
    return "A first call compiles and connects, so profile a later one. Else look at callbacks, or use a larger batch."


def _replicas(ranks: Sequence[RankProfile], slowest: Spent) -> Iterator[str]:
    """Fewer ranks would do the same computation between them, beside the slowest rank's host time and waits."""
    models = [rank.model for rank in ranks if rank.model]
    if not models or models[0].paged:
        return
    tp_size, capacity = models[0].tp_size, min(model.capacity for model in models)
    whole = tp_size * fmean(model.weight_bytes + model.working_bytes for model in models)
    size = next((size for size in range(1, tp_size) if tp_size % size == 0 and whole / size <= capacity), None)
    if size is None:
        return
    slowdown = 1 + (slowest.compute * (tp_size / size - 1) - (size == 1) * slowest.transfer) / slowest.wall
    gain, unit = tp_size / size / slowdown, "card" if ranks[0].on_gpu else "rank"
    fits = f"This model fits on one {unit}" if size == 1 else f"This model fits on {size} {unit}s"
    if gain < _WORTHWHILE:
        yield f"{fits}, but replicas would gain little: splitting it costs almost nothing here."
    else:
        yield (
            f"{fits}: {len(ranks) // size} replicas (tp_size={size}) would give about {gain:.1f} times the throughput, "
            f"and a single request would take about {slowdown:.1f} times as long."
        )
