import pytest

pytest.register_assert_rewrite("tests.tools.watch.kit", "tests.tools.watch.on_ranks")


@pytest.fixture(autouse=True)
def no_watch_fails_unnoticed(recwarn):
    yield
    assert not [each.message for each in recwarn if "minimoment.watch" in str(each.message)]
