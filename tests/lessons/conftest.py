import importlib

import pytest


@pytest.fixture(scope="module")
def course(request):
    """Imports a module of examples/lessons, as a lesson does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(request.config.rootpath / "examples/lessons")
        yield importlib.import_module


@pytest.fixture(scope="module")
def pages(course):
    return course("make_pages")
