"""Which remedies there are, and which methods they apply to."""

from search_spaces.config.settings import FIXED_ADJUSTMENT
from search_spaces.methods import Method
from search_spaces.trials import TrialSpec

REMEDIES = ("logit_adjust", "tau_norm", "ncm", "crt", "lws")
REMEDY_NAMES = ("none", *REMEDIES, "best", FIXED_ADJUSTMENT)


def why_not_applicable(remedy: str, spec: TrialSpec) -> str | None:
    """Say why a remedy does not apply to a trial, if it does not."""
    method = spec.method_info
    if remedy in ("lws", FIXED_ADJUSTMENT) and not method.scores_are_logits:
        return f"remedy {remedy} does not apply to method {method.name}, whose scores are not logits"
    if remedy in ("tau_norm", "ncm", "crt") and "classifier" in spec.own_hooks:
        return f"remedy {remedy} does not apply to your recipe's own classifier"
    if remedy == FIXED_ADJUSTMENT and (method.balances_classes or spec.training.balances_classes):
        cause = f"method {method.name}" if method.balances_classes else "its training"
        return f"remedy {remedy} would adjust twice, since {cause} already makes up for unequal classes"
    if remedy == FIXED_ADJUSTMENT and "sample" in spec.own_hooks:
        return f"remedy {remedy} needs the classes' frequencies, which your recipe's sample decides. Use logit_adjust"
    return None


def applicable_remedies(spec: TrialSpec) -> list[str]:
    """List the remedies that `best` chooses among."""
    return [remedy for remedy in REMEDIES if not why_not_applicable(remedy, spec)]


def remedies_to_fit(remedy: str, spec: TrialSpec) -> list[str]:
    """List what must be fitted for a cell's remedy, in order."""
    if remedy == "none":
        return []
    if remedy == "best":
        return [*applicable_remedies(spec), "best"]
    return [remedy]


def taus_to_try(remedy: str, method: Method) -> list[float]:
    """List the strengths to try: 0 to 2 by tenths, and finer where they are added to scores smaller than logits."""
    taus = {step / 10 for step in range(21)}
    if remedy == "logit_adjust" and not method.scores_are_logits:
        taus |= {step / 100 for step in range(60)}
    return sorted(taus)
