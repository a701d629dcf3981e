"""Simulated experiments with a known lift, and experiments on a broker without a worker."""

import asyncio
import itertools
from dataclasses import dataclass

import numpy as np
from sklearn.utils import murmurhash3_32

from tests.support.kafka import produce
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.engine.sessions.frames import encode_sessions
from yoda_stream.experiments.analysis import compute_purchase_moments
from yoda_stream.experiments.phases import define_experiments
from yoda_stream.experiments.statistics import estimate_lift
from yoda_stream.kafka.admin.topics import TopicNames
from yoda_stream.kafka.stores.experiment_log import record_experiments
from yoda_stream.settings import Settings
from yoda_stream.training.experiments_job import update_experiments


@dataclass(frozen=True)
class Scenario:
    """Two arms whose order values are lognormal, and Pareto with infinite variance for 2%."""

    visitor_count: int = 100_000
    look_count: int = 100
    treatment_share: float = 0.5
    conversion_rate: float = 0.03
    conversion_lift: float = 0
    order_value_lift: float = 0

    def simulate_looks(self, rng):
        """Yield the estimated lift in revenue per visitor at each look at one experiment."""
        shares = np.array([1 - self.treatment_share, self.treatment_share])
        visitors = rng.multinomial(self.visitor_count // self.look_count, shares, self.look_count)
        buyers = rng.binomial(
            visitors, self.conversion_rate * np.array([1, 1 + self.conversion_lift])
        )
        arms = np.repeat(np.tile([0, 1], self.look_count), buyers.ravel())
        revenues = rng.lognormal(4, 1, len(arms)) * (1 + self.order_value_lift * arms)
        revenues *= np.where(rng.random(len(arms)) < 0.02, 5 * (1 + rng.pareto(1.5, len(arms))), 1)
        for counts, stop in zip(visitors.cumsum(0).tolist(), buyers.sum(1).cumsum(), strict=True):
            moments = compute_purchase_moments(counts, arms[:stop], revenues[:stop])
            baseline, treatment = moments.metrics["revenue_per_visitor"]
            yield estimate_lift(treatment, baseline)

    def measure_rates(self, run_count, seed=0):
        """Return the fractions of runs that ever miss the true lift, and that ever exclude 0."""
        rng = np.random.default_rng(seed)
        true_lift = (1 + self.conversion_lift) * (1 + self.order_value_lift) - 1
        miss_count = 0
        decision_count = 0
        for _ in range(run_count):
            bounds = [(lift.low, lift.high) for lift in self.simulate_looks(rng)]
            low, high = np.array(bounds, float).T
            miss_count += ((low > true_lift) | (high < true_lift)).any()
            decision_count += ((low > 0) | (high < 0)).any()
        return miss_count / run_count, decision_count / run_count


def start_experiments(settings, experiments):
    """Record that exactly `experiments`, given as settings, run; as a worker does."""
    definitions = define_experiments(Settings(experiments=experiments).experiments)
    asyncio.run(record_experiments(settings, definitions))


def write_history(settings, clicks):
    """Write the `Click`s in `clicks` to history, as ended sessions."""
    records = encode_sessions(from_clicks(clicks), settings.sessions.idle_ms)
    produce(settings.broker, TopicNames.from_settings(settings).history, records)


def run_experiments_job(settings):
    """Store outcomes and publish reports, as the leader does."""
    return asyncio.run(update_experiments(settings))


def assign_by_formula(name, weights, visitor_id):
    """Return the index of the arm, as the docs tell a shop to compute it."""
    visitor_hash = murmurhash3_32(visitor_id.encode(), 0, positive=True)
    fraction = murmurhash3_32(name.encode(), visitor_hash, positive=True) / 2**32
    totals = list(itertools.accumulate(weights))
    return next(arm for arm, total in enumerate(totals) if fraction < total / totals[-1])
