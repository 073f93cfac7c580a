# cuzk's protocol for Curio, which has no token and no TLS. Let only Curio reach the address.
services:
  proofd:
    environment:
      PROOFD_GRPC_LISTEN: 0.0.0.0:9820
      PROOFD_GRPC_INSECURE: "true"
    ports:
      - ${PUBLISH_GRPC:-127.0.0.1:9820}:9820
