import faiss
import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """Inputs this small gain nothing from threads, which spin when other tests hold the cores."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    yield
    faiss.omp_set_num_threads(before)
