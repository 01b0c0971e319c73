from tests.training.runs import one_thread  # noqa: F401
