apiVersion: v2
name: caravan
description: One OpenAI-compatible endpoint for llama.cpp models, as a KubeRay RayService
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
