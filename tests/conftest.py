import gc


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that torch, pandas and scikit-learn have imported
