"""Scoring of defences on a population of clean and backdoored agents."""

from jaxshield.benchmark.agents import CustomAgent
from jaxshield.benchmark.label_leak import estimate_label_leak
from jaxshield.benchmark.population import Agent, load_population
from jaxshield.benchmark.runner import BenchmarkResult, load_agents, run_benchmark
from jaxshield.benchmark.trials import Trial

__all__ = [
    "Agent",
    "BenchmarkResult",
    "CustomAgent",
    "Trial",
    "estimate_label_leak",
    "load_agents",
    "load_population",
    "run_benchmark",
]
