import os

# huggingface_hub's client overflows on a timeout of more than 24 days, which an environment may set to mean "never".
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 24 * 3600))
