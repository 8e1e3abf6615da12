"""Environment variables for processes that run llama.cpp, unless the user has set them."""

ENGINE_ENVIRONMENT = {
    # How long OpenMP's threads spin before they sleep: across llama.cpp's barriers, but not across
    # the gap between steps, when a draft actor or the ingress wants the core.
    "GOMP_SPINCOUNT": "50000",
    # Huge pages for repacked weights and the KV cache, where Linux gives them only on request.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
