services:
  proofd:
    environment:
      NVIDIA_VISIBLE_DEVICES: all
      PROOFD_BACKEND: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
