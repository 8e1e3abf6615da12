"""Start a cluster, generate, and stop it: python examples/generate.py"""

from caravan import Cluster

with Cluster("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", ctx_size=1024) as cluster:
    print(cluster.generate("The capital of France is", max_tokens=8, temperature=0))

    question = [{"role": "user", "content": "What is the capital of Italy?"}]
    for piece in cluster.stream(question, max_tokens=24, temperature=0):
        print(piece, end="", flush=True)
    print()
