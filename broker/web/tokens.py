"""Deciding from a bearer token who is calling."""

import math
from typing import NamedTuple, Self

from msgspec.structs import replace

from broker.api.calls import Caller
from broker.config import ALL_TENANTS, DEFAULT_TENANT, Config, ConfigError, Operators, Tenant, token_hash
from broker.messages.states import Code, Refusal
from broker.web.oidc import CLOCK_SKEW, Issuer, claim_values


class Grant(NamedTuple):
    caller: Caller
    expires: float = math.inf


class SeveralTenants(Refusal):
    def __init__(self, tenants: list[str]) -> None:
        super().__init__(Code.INVALID, f"name one of the token's tenants in `tenant`: {', '.join(tenants)}")
        self.tenants = tenants


class Tokens:
    def __init__(self, config: Config) -> None:
        self._issuer = Issuer(config.oidc) if config.oidc else None
        self._learn(config)
        if not self._by_hash and not self._issuer:
            raise ConfigError(
                "api_listen: nobody could authenticate; add `token_hashes` (see `hpc-broker token`) or [oidc]"
            )

    def following(self, config: Config) -> Self:
        """Take up the settings if they have changed. Even the last token can be revoked."""
        if config is not self._config:
            if config.oidc != self._config.oidc:
                self._issuer = Issuer(config.oidc) if config.oidc else None
            self._learn(config)
        return self

    def _learn(self, config: Config) -> None:
        self._config = config
        self._operators_tenant = ALL_TENANTS if config.tenants else DEFAULT_TENANT
        self._by_hash: dict[str, Caller] = {}
        sections: tuple[tuple[Caller, Config | Operators | Tenant], ...] = (
            (Caller(DEFAULT_TENANT), config),
            (Caller(self._operators_tenant, operator=True), config.operators),
            *((Caller(name), tenant) for name, tenant in config.tenants.items()),
        )
        for caller, section in sections:
            for read_only, hashes in ((False, section.token_hashes), (True, section.read_only_token_hashes)):
                for digest in map(str.lower, hashes):
                    self._by_hash[digest] = replace(caller, user=digest[:15], read_only=read_only, via="http")

    async def grant(self, authorization: str | None, tenant: str | None) -> Grant:
        """`tenant` is the one that the call names, if any. Raises a Refusal."""
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise Refusal(Code.UNAUTHENTICATED, "send a token in the header `Authorization: Bearer TOKEN`")
        if caller := self._by_hash.get(token_hash(token)):
            grant = Grant(caller)
        elif self._issuer and token.isascii() and token.count(".") == 2:
            grant = self._from_claims(await self._issuer.verify(token), tenant)
        else:
            raise Refusal(Code.UNAUTHENTICATED, "the token is not known")
        if tenant in (None, grant.caller.tenant):
            return grant
        if not grant.caller.operator:
            raise Refusal(Code.FORBIDDEN, f"the token is for the tenant {grant.caller.tenant}")
        if tenant != ALL_TENANTS and self._config.tenant(tenant) is None:
            raise Refusal(Code.NOT_FOUND, f"there is no tenant {tenant[:100]!r}")
        return grant._replace(caller=replace(grant.caller, tenant=tenant))

    async def choices(self, authorization: str | None) -> tuple[Grant, list[str]]:
        """The token's grant for one of its tenants, and all the tenants that it may name."""
        try:
            grant = await self.grant(authorization, None)
        except SeveralTenants as several:
            return await self.grant(authorization, several.tenants[0]), several.tenants
        return grant, self._config.tenant_names(grant.caller.tenant)

    def _from_claims(self, claims: dict[str, object], wanted: str | None) -> Grant:
        oidc = self._config.oidc
        if oidc is None:  # The settings changed while the token was being verified.
            raise Refusal(Code.UNAUTHENTICATED, "the token is not known")
        roles = claim_values(claims, oidc.role_claim)
        user, expires = str(claims["sub"]), float(str(claims["exp"])) + CLOCK_SKEW
        if oidc.operator_role in roles:
            read_only = oidc.read_only_role in roles
            return Grant(Caller(self._operators_tenant, user, True, read_only, via="http"), expires)
        if oidc.user_role not in roles and oidc.read_only_role not in roles:
            known = f"{oidc.user_role}, {oidc.read_only_role} or {oidc.operator_role}"
            raise Refusal(Code.FORBIDDEN, f"the token's claim `{oidc.role_claim}` has no role of {known}")
        named = claim_values(claims, oidc.tenant_claim) if self._config.tenants else {DEFAULT_TENANT}
        tenants = sorted(name for name in named if self._config.tenant(name))
        if not tenants:
            raise Refusal(Code.FORBIDDEN, f"the token's claim `{oidc.tenant_claim}` names no known tenant")
        if wanted is None and tenants[1:]:
            raise SeveralTenants(tenants)
        tenant = wanted if wanted and wanted in tenants else tenants[0]
        return Grant(Caller(tenant, user, read_only=oidc.read_only_role in roles, via="http"), expires)
