"""How long preflight takes the first time, and once it is remembered.

python -m benchmarks.preflight [RANKS]
"""

import os
import subprocess
import sys
import tempfile
import time


def one_rank() -> None:
    from hf_dsplugin.distributed import preflight
    from hf_dsplugin.distributed.world import World

    world = World(timeout=120)
    with world.channel.call(120):
        world.channel.share(None)
        started = time.perf_counter()
        route = preflight.choose_route(world.party(), world.nodes)
        seconds = max(world.channel.share(time.perf_counter() - started))
    if world.rank == 0:
        print(f"{sys.argv[1]}: {seconds:.3f} s, {world.size} ranks on {world.gpus} GPU(s), {route.name}")


def main() -> None:
    ranks = sys.argv[1] if len(sys.argv) > 1 else "2"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as home:
        for job in ("first", "remembered"):
            environment = os.environ | {"HF_HOME": home, "OMP_NUM_THREADS": "1"}
            subprocess.run([*launcher, "-m", "benchmarks.preflight", job], env=environment, check=True)


if __name__ == "__main__":
    one_rank() if "RANK" in os.environ else main()
