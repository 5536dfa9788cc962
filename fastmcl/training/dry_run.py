"""The checks of a run that is not started, and its settings as TOML."""

from fastmcl.config.load import to_toml
from fastmcl.config.resolve import awaiting_dataset, awaiting_timing
from fastmcl.device import choose_device
from fastmcl.tasks.real_data import load_real_data, shapes_need_data, shapes_of
from fastmcl.training.assemble import engine_config_for
from fastmcl.training.plan import Request, Warn, check_plan_fits, make_plan
from fastmcl.training.resume import describe_changes
from fastmcl.training.summary import describe_engine
from fastmcl.training.transfer import check_generator_fits


def dry_run(request: Request, ranks: int, warn: Warn) -> str:
    folder = request.folder()
    plan = make_plan(request, folder, ranks, warn)
    config = plan.config
    engine_config = engine_config_for(config, choose_device(config.engine.device))
    check_plan_fits(plan, folder, engine_config, ranks)
    if plan.source is not None and shapes_need_data(config):
        check_generator_fits(config, shapes_of(config, load_real_data(config)), plan.source)
    comments = [
        *describe_engine(config, engine_config, ranks),
        *engine_config.notes,
        *describe_changes(plan.changes, plan.step),
    ]
    if awaiting := awaiting_dataset(config, plan.auto, ranks) + awaiting_timing(plan.auto):
        comments.append('What is "auto" is decided when the data has been counted and the first steps timed.')
    return "".join(f"# {line}\n" for line in comments) + "\n" + to_toml(config, awaiting)
