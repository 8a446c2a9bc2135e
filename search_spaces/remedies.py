"""Which remedies there are, and which methods they apply to."""

REMEDIES = ("logit_adjust", "tau_norm", "ncm", "crt", "lws")
NOT_APPLICABLE = {("lws", "svm"): "it learns scales by cross-entropy, and an SVM's scores are not logits"}


def why_not(remedy: str, method: str) -> str | None:
    """Say why a remedy does not apply to a method, if it does not."""
    reason = NOT_APPLICABLE.get((remedy, method))
    return reason and f"remedy {remedy} does not apply to method {method}: {reason}"


def to_fit(remedy: str, method: str) -> list[str]:
    """List what must be fitted for a cell's remedy, in order."""
    if remedy == "best":
        return [*(name for name in REMEDIES if not why_not(name, method)), "best"]
    return [] if remedy == "none" else [remedy]


def taus(remedy: str, method: str) -> list[float]:
    """List the strengths to try: 0 to 2 by tenths, and finer where they are added to an SVM's small scores."""
    tenths = {step / 10 for step in range(21)}
    fine = (remedy, method) == ("logit_adjust", "svm")
    return sorted(tenths | {step / 100 for step in range(60)} if fine else tenths)
