"""One training run: everything between the request and the loop. Every rank runs it; only the first writes."""

import json
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fastmcl.config import Config
from fastmcl.config.load import validate, with_settings
from fastmcl.config.resolve import LARGE_DATASET, awaiting_timing, resolve
from fastmcl.data.batches import Batches
from fastmcl.data.dataset import Dataset, Shapes
from fastmcl.data.load import store_dataset
from fastmcl.device import choose_device, is_cuda, keeping_device_state, reset_peak_memory
from fastmcl.distributed.ranks import Ranks
from fastmcl.distributed.stopping import StopSignals, StopVote
from fastmcl.engine.config import EngineConfig
from fastmcl.engine.engine import Engine
from fastmcl.engine.profiling import profile_engine
from fastmcl.engine.recipe import Recipe
from fastmcl.errors import FastmclError, UserError
from fastmcl.evaluation.scorer import training_scorer
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder
from fastmcl.tasks.real_data import load_real_data, shapes_of
from fastmcl.tasks.task import Task, task_for
from fastmcl.torch_defaults import torch_defaults
from fastmcl.training.assemble import Group, build_batches, build_engine, engine_config_for, recipe_of
from fastmcl.training.callbacks import Callback, Callbacks, Outcome
from fastmcl.training.dead_heads import DeadHeads
from fastmcl.training.first_state import load_first_state
from fastmcl.training.loop import Loop
from fastmcl.training.memory import memory_for, place_dataset
from fastmcl.training.network_checks import check_new_networks
from fastmcl.training.plan import LENGTH_KEYS, Plan, Request, check_plan_fits, check_plan_learns, make_plan
from fastmcl.training.previews import Previews
from fastmcl.training.recorder import Recorder
from fastmcl.training.summary import describe_engine, describe_placement, describe_rates, describe_recipe
from fastmcl.training.tensorboard import TensorBoard
from fastmcl.training.time_limit import seconds_per_step, steps_that_fit
from fastmcl.training.unused_settings import check_settings_read, settings_read

PROFILED_STEPS = 16


def _places_dataset_last(config: Config, device: torch.device) -> bool:
    """On a GPU, "auto" gives the dataset only what everything else has been seen to leave."""
    return config.data.placement == "auto" and is_cuda(device)


def run_training(
    request: Request, callbacks: Iterable[Callback], signals: StopSignals, profile: bool = False
) -> Outcome:
    """Train on every rank of the job. `signals` listens from the first step on, until the caller closes it."""
    outcome = None
    with torch_defaults(), Ranks.joined() as ranks:
        listeners = Callbacks(callbacks if ranks.is_first else [])
        try:
            listeners.add(DeadHeads(listeners))
            session = Session(request, ranks, listeners, signals)
            reached = session.run(profile)
            while session.has_paused:  # The engine is built anew for the settings that follow.
                session = Session(Request(resume=reached.folder), ranks, listeners, signals)
                reached = session.run(profile=False)
            outcome = reached
        except FastmclError as error:  # Told before any rank exits, since a launcher then ends the others.
            listeners.tell(methodcaller("on_error", error))
            raise
        finally:
            listeners.tell(lambda callback: callback.on_end(outcome))
    if listeners.failure is not None:
        raise listeners.failure
    return outcome


class Session:
    def __init__(self, request: Request, ranks: Ranks, callbacks: Callbacks, signals: StopSignals) -> None:
        self._request, self._ranks, self._callbacks, self._signals = request, ranks, callbacks, signals
        self._folder, self._began = request.folder(), time.perf_counter()
        self.has_paused = False
        """Whether it ended only because it came to a change that the run had made before it lost a checkpoint."""

    def run(self, profile: bool) -> Outcome:
        ranks, callbacks = self._ranks, self._callbacks
        with ExitStack() as stack:
            plan, is_new = self._agree_on_plan(stack)
            engine_config = self._choose_engine(plan)
            stack.enter_context(keeping_device_state(engine_config.device))
            stack.enter_context(engine_config.applied())
            plan = self._with_datasets_stored(plan)
            group = ranks.gradient_group(engine_config.device)
            dataset, batches = self._load_data(plan.config, engine_config.device, group)
            plan = self._resolved(plan, dataset)
            config, shapes = plan.config, self._agree_on_shapes(plan, dataset)
            # As a resume will find it: the dataset's size decides whether anything is orthogonalised.
            task, engine_config = task_for(config), engine_config_for(config, engine_config.device)
            recipe = self._recipe(task, plan, dataset, shapes, batches, engine_config, group)
            with ranks.alone(), memory_for("the networks", config):
                engine = build_engine(config, recipe, engine_config, group)
            stack.callback(engine.close)

            previews = recorder = None
            with ranks.together():
                if ranks.is_first:
                    checkpoint_at = load_first_state(plan, task, engine, dataset, shapes, ranks.count, callbacks)
                    previews = self._previews(checkpoint_at(plan.step), dataset, engine_config.device)
                    if is_new:
                        self._claim_folder(stack)
            self._folder = RunFolder(Path(self._from_first_rank(str(self._folder.path))))
            self._share_state(engine)
            if engine.steps_done < config.train.steps:
                self._warm_up(config, engine, profile)
                with ranks.together():
                    if previews is not None:
                        previews.rehearse(checkpoint_at(plan.step))
                    if _places_dataset_last(config, engine_config.device):
                        callbacks.note(
                            describe_placement(batches.nbytes, place_dataset(config, batches, engine_config.device))
                        )
            if "train.steps" in plan.auto:
                draw_grid = None if previews is None else partial(previews.sample_grid, checkpoint_at(0))
                config = self._timed(plan, engine, draw_grid)
            callbacks.note(describe_rates(config) if task.is_built_in else describe_recipe(recipe))

            with ranks.together():
                if previews is not None:
                    self._folder.begin(config, plan.step, plan.damaged, plan.changes)
                    callbacks.note(f"run     {self._folder.path}")
                    recorder = Recorder(
                        self._folder,
                        lambda step: replace(checkpoint_at(step), config=config),
                        previews,
                        config,
                        engine_config.device,
                        callbacks,
                        self._signals,
                    )
                    callbacks.start(config, self._folder.path, plan.step)
                self._signals.listen()
            vote = StopVote(ranks, self._signals, lambda: callbacks.want_to_stop)
            pause_at = self._from_first_rank(plan.next_change)
            try:
                stop = Loop(config, engine, ranks, vote, callbacks, recorder, pause_at).run(plan.checkpoint)
            except FastmclError as error:
                raise self._with_last_checkpoint(error) from error
            self.has_paused = stop is not None and engine.steps_done == pause_at and vote.now() is None
            stopped_by = None if stop is None else stop.signal
            return Outcome(self._folder.path, engine_config.device, engine.steps_done, stop is None, stopped_by)

    def _from_first_rank(self, value: Any) -> Any:
        return json.loads(self._ranks.share_bytes(json.dumps(value).encode()))

    def _agree_on_plan(self, stack: ExitStack) -> tuple[Plan, bool]:
        """The plan, and whether its run is new. Only the first rank's has the checkpoints."""
        plan, is_new = None, True
        with self._ranks.together():
            if self._ranks.is_first:
                is_new = bool(self._request.default_name) or not self._folder.is_run()
                if self._request.resume and not is_new:
                    stack.enter_context(self._folder.locked())
                plan = make_plan(self._request, self._folder, self._ranks.count, self._callbacks.warn)
                if plan.config.train.tensorboard:
                    self._callbacks.add(TensorBoard())
        settings, auto = self._from_first_rank(plan and [plan.config.flat(), plan.auto])
        return plan or Plan(validate(settings), tuple(auto)), is_new

    def _with_datasets_stored(self, plan: Plan) -> Plan:
        """Read each dataset that was given in Python into the cache, once on each node, and name it by its path."""
        task, paths = task_for(plan.config), {}
        with self._ranks.together():
            for setting, dataset in self._request.datasets.items() if not self._ranks.local_rank else ():
                reading = plan.config.data, task.family.points, task.labels_needed_by, self._callbacks.decoding
                path, report = store_dataset(dataset, *reading)
                paths[setting] = str(path)
                self._report(report.warnings, report.lines)
        return replace(plan, config=with_settings(plan.config, self._from_first_rank(paths)))

    def _resolved(self, plan: Plan, dataset: Dataset) -> Plan:
        size, classes = self._from_first_rank([len(dataset), len(dataset.classes)])
        config = resolve(plan.config, plan.auto, self._ranks.count, size, classes=classes)
        if config.optimizer.orthogonalise != plan.config.optimizer.orthogonalise:
            self._callbacks.note(f"data    under {LARGE_DATASET:,} samples, so the gradients are not orthogonalised")
        return replace(plan, config=config)

    def _report(self, warnings: list[str], lines: list[str]) -> None:
        for line in warnings:
            self._callbacks.warn(line)
        for line in lines:
            self._callbacks.note(line)

    def _agree_on_shapes(self, plan: Plan, dataset: Dataset) -> Shapes:
        """A resumed run keeps the units in which its networks have learnt."""
        shapes = shapes_of(plan.config, dataset)
        units = plan.checkpoint.shapes if plan.checkpoint and plan.checkpoint.shapes == shapes else shapes
        centre, scale, float64 = self._from_first_rank([units.centre, units.scale, units.float64])
        if scale:
            self._callbacks.note("data    standardised for training; samples and scores stay in its own units")
        return replace(shapes, centre=tuple(centre), scale=tuple(scale), float64=float64)

    def _choose_engine(self, plan: Plan) -> EngineConfig:
        config, ranks = plan.config, self._ranks
        with ranks.together():
            device = choose_device(config.engine.device, ranks.local_rank)
            engine_config = engine_config_for(config, device)
            if ranks.is_first:
                check_plan_fits(plan, self._folder, engine_config, ranks.count)
        for line in describe_engine(config, engine_config, ranks.count):
            self._callbacks.note(line)
        for line in engine_config.notes:
            self._callbacks.warn(line)
        return engine_config

    def _load_data(self, config: Config, device: torch.device, group: Group) -> tuple[Dataset, Batches]:
        with self._ranks.together():
            dataset = load_real_data(config, self._callbacks.decoding)
            with memory_for("the step", config):
                batches = build_batches(config, dataset, device, group)
            resident = not _places_dataset_last(config, device) and place_dataset(config, batches, device)
            self._report(dataset.report.warnings, dataset.describe(resident))
        return dataset, batches

    def _recipe(
        self,
        task: Task,
        plan: Plan,
        dataset: Dataset,
        shapes: Shapes,
        batches: Batches,
        engine_config: EngineConfig,
        group: Group,
    ) -> Recipe:
        config, callbacks = plan.config, self._callbacks
        starts_run = self._ranks.is_first and plan.checkpoint is None
        with self._ranks.together():
            if self._ranks.local_rank == 0:
                task.fetch()
        with self._ranks.together(), memory_for("the networks", config):
            if starts_run:
                check_new_networks(config, shapes, dataset, plan.given)
            recipe = recipe_of(
                task, dataset, shapes, batches, engine_config, group, starts_run=starts_run, progress=callbacks.progress
            )
        for line in task.notes:
            callbacks.note(line)
        if not task.is_built_in:
            with self._ranks.alone(), memory_for("the step", config):
                read = settings_read(config, dataset, shapes, batches, engine_config, group)
            with self._ranks.together():
                check_settings_read(config, read, plan.given, callbacks.note)
                if "train.steps" in plan.auto and recipe.schedule_steps is None and read & set(LENGTH_KEYS):
                    raise UserError(
                        f"the task {task.name} reads the run's length before --minutes can fix it; give --steps"
                    )
                if self._ranks.is_first and "generator.lr_schedule" in read:
                    check_plan_learns(plan, callbacks.warn)
        return recipe

    def _previews(self, checkpoint: Checkpoint, dataset: Dataset, device: torch.device) -> Previews:
        config, scorer = checkpoint.config, None
        if config.eval.every:
            self._callbacks.busy("loading the feature network and scoring the real data")
            with memory_for("the scoring", config):
                scorer = training_scorer(config, dataset, device)
            for line in scorer.warnings:
                self._callbacks.warn(line)
        return Previews(checkpoint, dataset, device, scorer)

    def _claim_folder(self, stack: ExitStack) -> None:
        """A run that fails before its first step leaves no folder behind."""
        name = self._request.default_name
        existed = not name and self._folder.path.exists()
        if name:
            self._folder = RunFolder.create_unused(name)
        stack.enter_context(self._folder.locked())
        if not self._folder.is_vacant():
            raise UserError(f"another run has started in {self._folder.path}")
        if not existed:
            stack.callback(self._folder.remove_if_vacant)

    def _warm_up(self, config: Config, engine: Engine, profile: bool) -> None:
        engine_config = engine.config
        self._callbacks.busy("compiling" if engine_config.compile else "warming up")
        began = time.perf_counter()
        with self._ranks.alone(), memory_for("the step", config):
            engine.prepare()
            if engine_config.compile:
                self._callbacks.note(f"compiled in {time.perf_counter() - began:.1f} s")
            if profile:
                self._callbacks.tell(methodcaller("on_profile", profile_engine(engine, PROFILED_STEPS)))
            if _places_dataset_last(config, engine_config.device):
                # Compiling's peak is not the step's. Step 0 has every phase, so one more of it shows the true one.
                reset_peak_memory(engine_config.device)
                saved, start = engine.state.snapshot(), engine.steps_done
                engine.restore(saved, 0)
                engine.step()
                engine.restore(saved, start)

    def _timed(self, plan: Plan, engine: Engine, draw_grid: Callable[[], object] | None) -> Config:
        """With the steps that fit in `train.minutes`, and all that follows from them."""
        config, ranks = plan.config, self._ranks
        self._callbacks.busy("timing the first steps")
        with ranks.alone(), memory_for("the step", config):
            step = seconds_per_step(engine, ranks, config.train.minutes)
        began = time.perf_counter()
        with ranks.together():
            if draw_grid is not None:
                draw_grid()
        now = time.perf_counter()
        steps = steps_that_fit(config, plan.auto, now - self._began, step, now - began, self._callbacks.warn)
        config = with_settings(config, {"train.steps": self._from_first_rank(steps)})
        config = resolve(config, awaiting_timing(plan.auto), ranks.count)
        if engine.recipe.schedule_steps is not None:
            engine.recipe.schedule_steps.fill_(config.schedule.steps)
        self._callbacks.note(
            f"time    {config.train.steps:,} steps of {1000 * step:,.1f} ms fit in {config.train.minutes:g} min"
        )
        return config

    def _share_state(self, engine: Engine) -> None:
        """The other ranks take the first one's state, so they need not see its disk."""
        if self._ranks.count > 1:
            own = safetensors.torch.save(engine.state.snapshot()) if self._ranks.is_first else b""
            tensors = safetensors.torch.load(self._ranks.share_bytes(own))
            engine.restore(tensors, int(self._ranks.greatest(engine.steps_done)[0]))

    def _with_last_checkpoint(self, error: FastmclError) -> FastmclError:
        saved = self._folder.checkpoints()
        left = f"The last good checkpoint is {saved[-1]}" if saved else "No checkpoint had been written yet"
        return type(error)(f"{error}. {left}")
