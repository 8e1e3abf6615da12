# What `serve build` writes for the config in test_surface.py, less the plain numbers. Users keep
# such files, so these deployment names, import paths and arguments must go on working.
deployments:
  - name: router
  - name: target-a
    autoscaling_config:
      policy:
        policy_function: caravan.deploy.autoscaling.FollowNodes
        policy_kwargs: {labels: {}, gpus: 0, either: true, any_gpu: false, spared: 0, per_gpu: 1.0}
  - name: target-a-1gpu
    autoscaling_config:
      policy:
        policy_function: caravan.deploy.autoscaling.FollowNodes
        policy_kwargs: {labels: {}, gpus: 1, either: true, any_gpu: false, spared: 2, per_gpu: 1.0}
  - name: draft-a
  - name: encoder-a
    autoscaling_config:
      policy:
        policy_function: caravan.deploy.autoscaling.AskRouter
  - name: target-c-1cpu
    autoscaling_config:
      policy:
        policy_function: caravan.deploy.autoscaling.AskRouter
  - name: encoder-c
    autoscaling_config:
      policy:
        policy_function: caravan.deploy.autoscaling.AskRouter
  - name: ingress
