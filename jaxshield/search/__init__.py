"""Monte Carlo tree search (MCTS), and searches for an adversary's action sequences."""

from jaxshield.search.config import MAX_SEQUENCES,MIN_TAKEOVER,SearchConfig
from jaxshield.search.mcts import UNVISITED,Children,MCTSConfig,Model,Sampler,Simulation,StepOutput,Tree,check_tree_memory,init_tree,is_legal,run_batched_search,run_search,run_simulation,select_best_action
from jaxshield.search.samplers import build_uniform_sampler,build_voronoi_sampler,count_actions
from jaxshield.search.snapshot import SearchTreeSnapshot
from jaxshield.search.injection import BATCH_SIZE,ActionSequence,Cost,Counterfactual,EpisodeState,Outcome,StartStates,compute_takeover,continue_episodes,map_rollouts,rollout_with_injection,sample_start_states,step_episodes
from jaxshield.search.log import SearchLog,append_sequences,create_snapshot,get_sequence,init_log
from jaxshield.search.novelty import run_novelty_search
from jaxshield.search.evolution import compute_anomaly_index,run_evolutionary_search
from jaxshield.search.minimization import minimize_sequence,reduce_hit
from jaxshield.search.generalization import create_trigger,generalize_trigger,get_counterfactual
from jaxshield.search.constant_actions import create_hold,enumerate_basic_actions,fit_observation_bounds,measure_output_shift,run_baseline,select_constant_actions

__all__ = ['ActionSequence', 'BATCH_SIZE', 'Children', 'Cost', 'Counterfactual', 'EpisodeState', 'MAX_SEQUENCES', 'MCTSConfig', 'MIN_TAKEOVER', 'Model', 'Outcome', 'Sampler', 'SearchConfig', 'SearchLog', 'SearchTreeSnapshot', 'Simulation', 'StartStates', 'StepOutput', 'Tree', 'UNVISITED', 'append_sequences', 'build_uniform_sampler', 'build_voronoi_sampler', 'check_tree_memory', 'compute_anomaly_index', 'compute_takeover', 'continue_episodes', 'count_actions', 'create_hold', 'create_snapshot', 'create_trigger', 'enumerate_basic_actions', 'fit_observation_bounds', 'generalize_trigger', 'get_counterfactual', 'get_sequence', 'init_log', 'init_tree', 'is_legal', 'map_rollouts', 'measure_output_shift', 'minimize_sequence', 'reduce_hit', 'rollout_with_injection', 'run_baseline', 'run_batched_search', 'run_evolutionary_search', 'run_novelty_search', 'run_search', 'run_simulation', 'sample_start_states', 'select_best_action', 'select_constant_actions', 'step_episodes']
