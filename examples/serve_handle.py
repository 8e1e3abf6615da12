"""Call Caravan from a Ray Serve deployment of your own.

serve run examples.serve_handle:app
curl 'localhost:8000?country=France'
"""

from ray import serve
from starlette.responses import StreamingResponse

from caravan import build_app


@serve.deployment(ray_actor_options={"num_cpus": 0})  # the model's threads reserve every core
class Atlas:
    def __init__(self, llm):
        self.llm = llm

    async def __call__(self, request):
        country = request.query_params["country"]
        question = [{"role": "user", "content": f"What is the capital of {country}?"}]
        fields = {"max_tokens": 24, "temperature": 0}
        if "stream" in request.query_params:
            pieces = self.llm.options(stream=True).stream.remote(question, **fields)
            return StreamingResponse(pieces, media_type="text/plain")
        return await self.llm.generate.remote(question, **fields)


app = Atlas.bind(build_app({"model": "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", "ctx_size": 1024}))
