from tests.soak import OPERATIONS, run_soak


def test_short_soak_runs_every_operation_and_matches_the_reference(graph_config):
    assert set(run_soak(30, 1, graph_config.device)) == set(OPERATIONS)
