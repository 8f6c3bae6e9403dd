import pytest

pytest.register_assert_rewrite("tests.integration.upgrade.deployment", "tests.integration.upgrade.leftovers")
