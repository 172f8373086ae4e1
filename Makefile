# make demo    a throwaway PostgreSQL, sample tenants and the pooler
# make test    every test; ONLY='login:: tls::' picks some, PG=18 another PostgreSQL
# make drivers the driver matrix alone
# make lint    rustfmt, clippy, rustdoc, unused dependencies, ruff and mypy
# make bench   Landlord against PgBouncer; BENCH='headline --quick' picks rows and passes options
# make bench-NAME     another benchmark, bench/NAME.py
# make check-packet-loss  the soak with lost packets, and a host that vanishes; needs root
# make check-image    builds the container image with podman and runs queries through it
# make check-install  the slow checks of packaging and installation
#
# Each installs what it is missing, or says what to install.

export PG

.PHONY: demo test drivers lint bench check-packet-loss check-image check-install

demo:
	@scripts/with rust postgres -- cargo run --locked -- demo

test:
	@scripts/with rust postgres services drivers -- cargo test --locked --no-fail-fast -- $(ONLY)

drivers:
	@scripts/with rust postgres drivers -- cargo test --locked --test it -- drivers::

RUST_LINT = scripts/with rust rust_linters --

lint:
	@scripts/with python_linters -- scripts/lint-python
	@$(RUST_LINT) cargo fmt --check
	@$(RUST_LINT) cargo fmt --check --manifest-path bench/load/Cargo.toml
	@$(RUST_LINT) cargo fmt --check --manifest-path fuzz/Cargo.toml
	@$(RUST_LINT) cargo clippy --locked --all-targets -- -D warnings
	@$(RUST_LINT) cargo clippy --locked --all-targets --manifest-path bench/load/Cargo.toml -- -D warnings -D unused_crate_dependencies
	@$(RUST_LINT) cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir $${CARGO_TARGET_DIR:-target} -- -D warnings
	@RUSTDOCFLAGS='-D warnings' $(RUST_LINT) cargo doc --locked --lib --no-deps --document-private-items

bench: bench-run

bench-%:
	@scripts/with rust -- cargo build --locked --release
	@scripts/with rust postgres bench -- python3 bench/$*.py $(BENCH)

check-packet-loss:
	@scripts/with rust postgres firewall -- cargo test --locked --test it --no-run
	@scripts/with rust postgres firewall -- scripts/in-namespace cargo test --offline --test it -- --ignored --test-threads 1 soak::packets::

check-image:
	@scripts/with rust postgres containers -- cargo test --locked --test it -- --ignored packaging::

check-install:
	@scripts/with rust postgres -- scripts/check-install
