# From the repository's root: docker build --file docker/Dockerfile --tag landlord .
#
# To pack a binary that is already built, with no registry:
#   docker/make-rootfs target/release/landlord /tmp/rootfs
#   podman build --file docker/Dockerfile --build-context rootfs=/tmp/rootfs --tag landlord docker

FROM docker.io/library/rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && strip target/release/landlord \
    && docker/make-rootfs target/release/landlord /rootfs

FROM scratch AS rootfs
COPY --from=build /rootfs/ /

FROM scratch
COPY --from=rootfs / /
USER 65532:65532
# A file mounted here as pooler.toml is used; without one, the LANDLORD_* variables are.
WORKDIR /etc/landlord
ENV PATH=/usr/local/bin
EXPOSE 6432
HEALTHCHECK --interval=10s --timeout=5s --start-period=5s CMD ["landlord", "health"]
ENTRYPOINT ["landlord"]
CMD ["serve"]
