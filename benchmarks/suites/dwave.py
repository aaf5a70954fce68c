"""Reads of simulated QPUs against Ocean's defaults, the verdict's error rates, and speed."""

from benchmarks.qpu.accuracy import LADDER
from benchmarks.qpu.freeze_out import CASES, DEVICES
from benchmarks.runs import Run

ACCURACY, VERDICTS, SPEED = (f"benchmarks.qpu.{name}" for name in ("accuracy", "verdicts", "speed"))
FREEZE_OUT = "benchmarks.qpu.freeze_out"
IDEAL, FLAWED = ({"flawed": flawed, "n": 100_000} for flawed in (False, True))
CORRELATED = "one Gibbs chain", "50 Gibbs chains in turn", "nine reads in ten repeat"
WRONG = "weights off by 0.1", "betas 0.8 and 1.25 mixed", "5% of bits flipped"
TRIALS = [
    *((machine, "exact", 200) for machine in ("8x8", "peaked 8x8", "40x40")),
    *(("8x8", kind, 200) for kind in CORRELATED),
    *(("8x8", kind, 200) for kind in ("an ideal simulator", "visible nodes only")),
    *((machine, kind, 20) for machine in ("8x8", "40x40") for kind in WRONG),
]
GLASS = {"size": 2, "reads": 10_000}
HOSTS = [
    (12, 100_000, ("stoqjax", "Ocean, fixed embedding", "Ocean, EmbeddingComposite")),
    (64, 10_000, ("stoqjax", "Ocean, fixed embedding")),
]

RUNS = [
    Run("ideal 12x12", "stoqjax", f"{ACCURACY}:ours", IDEAL),
    Run("ideal 12x12", "Ocean's defaults", f"{ACCURACY}:ocean", IDEAL),
    Run("flawed 12x12", "Ocean's defaults", f"{ACCURACY}:ocean", FLAWED),
    *(Run("flawed 12x12", step, f"{ACCURACY}:ours", FLAWED | {"step": step}) for step in LADDER),
    *(
        Run(case, way, f"{ACCURACY}:large", {"chain_breaks": way, "chain_strength": strength})
        for case, strength in (("recorded 64x64", None), ("recorded 64x64, weak chains", 0.4))
        for way in ("discard", "vote")
    ),
    Run("training 8x8", "stoqjax", f"{ACCURACY}:training"),
    *(
        Run(
            f"false alarms, weights of {size}",
            "stoqjax",
            f"{VERDICTS}:false_alarms",
            {"side": 6, "size": size, "runs": 10},
        )
        for size in (0.02, 0.3, 1, 3, 6)
    ),
    Run("2000Q reads", "stoqjax", f"{VERDICTS}:real_reads"),
    *(
        Run(
            f"verdict {name}",
            kind,
            f"{VERDICTS}:rate",
            {"machine": name, "kind": kind, "runs": runs},
        )
        for name, kind, runs in TRIALS
    ),
    *(Run("freeze-out", case, f"{FREEZE_OUT}:rate", {"case": case}) for case in CASES),
    *(Run("freeze-out", case, f"{FREEZE_OUT}:simulated", {"case": case}) for case in DEVICES),
    *(
        Run(
            "speed: P2, 10,000 exact reads",
            name,
            f"{SPEED}:dimod_sampler",
            {"contender": name} | GLASS,
        )
        for name in ("stoqjax", "Ocean")
    ),
    *(
        Run(f"speed: host, {side}x{side}", name, f"{SPEED}:host", arguments)
        for side, reads, names in HOSTS
        for name in names
        for arguments in [{"contender": name, "side": side, "reads": reads}]
    ),
    *(
        Run(f"speed: compare, {side}x{side}", name, f"{SPEED}:simulator", arguments)
        for side, size, name in (
            (8, 1, "ideal"),
            (12, 1, "ideal"),
            (12, 1, "flawed"),
            (64, 0.3, "ideal"),
        )
        for arguments in [{"side": side, "size": size, "flawed": name == "flawed"}]
    ),
]
