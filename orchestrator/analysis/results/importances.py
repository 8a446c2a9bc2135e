"""How much each searched key mattered."""

from orchestrator.planning.search_state import SearchState
from search_spaces.search import position_in
from storage.workspace.records import WORST

FEWEST_CANDIDATES = 4


def importances(search: SearchState) -> dict[str, float]:
    """Give Optuna's fANOVA shares in percent, for the keys that all candidates have. One key alone has none."""
    scores = {
        each: score for each in search.candidates if (score := search.score_to_learn_from(each)) is not None
    }
    space = search.planned.settings.space
    keys = [key for key in space if all(key in each.searched for each in scores)]
    keys = [key for key in keys if not any(key in own for own in search.planned.settings.by_variant.values())]
    sound = {score for score in scores.values() if score > WORST}
    if len(keys) < 2 or len(scores) < FEWEST_CANDIDATES or len(sound) < 2:
        return {}
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = dict.fromkeys(keys, optuna.distributions.FloatDistribution(0, 1))
    study = optuna.create_study(direction="maximize")
    for candidate, score in scores.items():
        params = {key: position_in(space[key], candidate.searched[key]) for key in keys}
        study.add_trial(
            optuna.trial.create_trial(
                params=params, distributions=dict(distributions), value=max(score, min(sound))
            )
        )
    evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
    shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {key: 100 * share for key, share in shares.items()}
