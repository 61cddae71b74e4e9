//! What every download has in common: the proxy and the certificates that the environment names.

use tefra::Result;
use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Proxy, ProxyProtocol};

use crate::messages::invalid;

/// The settings of a client for an address and those that it redirects to. It trusts the system's certificates, or the
/// bundled ones on a system that has none.
pub fn client_for(address: &str) -> Result<ConfigBuilder<AgentScope>> {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    let system = rustls_native_certs::load_native_certs().certs;
    let system = Vec::from_iter(system.iter().map(|certificate| Certificate::from_der(certificate).to_owned()));
    let chosen = ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().find_map(|name| Some((name, variable(name)?)));
    let roots = match chosen {
        _ if !system.is_empty() => RootCerts::new_with_certs(&system),
        Some((name, path)) if is_secure(address) => {
            return Err(invalid(format_args!("{name} is {path:?}, which has no PEM certificate")));
        }
        _ => RootCerts::WebPki,
    };
    let tls = TlsConfig::builder().root_certs(roots).build();
    Ok(Agent::config_builder().tls_config(tls).proxy(proxy_for(address, variable)?))
}

fn is_secure(address: &str) -> bool {
    address.get(..6).is_some_and(|scheme| scheme.eq_ignore_ascii_case("https:"))
}

/// As curl and Python choose it. `ureq`'s own choice ignores the scheme, and goes round a proxy that it cannot use.
pub fn proxy_for(address: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let either_case =
        |name: &str| [name.to_lowercase(), name.into()].into_iter().find_map(|name| Some((variable(&name)?, name)));
    let own = if is_secure(address) { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let Some((value, name)) = either_case(own).or_else(|| either_case("ALL_PROXY")) else { return Ok(None) };
    // The value may hold a password, so it is not shown.
    let wrong = |what: &str| invalid(format_args!("{name} {what}; set {own} to http://HOST:PORT"));
    let given = Proxy::new(value.trim()).map_err(|_| wrong("is not the address of a proxy"))?;

    let mut proxy = Proxy::builder(given.protocol()).host(given.host()).port(given.port());
    proxy = given.username().into_iter().fold(proxy, |proxy, name| proxy.username(name));
    proxy = given.password().into_iter().fold(proxy, |proxy, password| proxy.password(password));
    let exempt = either_case("NO_PROXY").unwrap_or_default().0;
    for host in exempt.split([',', ' ']).map(|host| host.trim_start_matches('.')).filter(|host| !host.is_empty()) {
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    let proxy = proxy.build().map_err(|_| wrong("is not the address of a proxy"))?;
    match proxy.protocol() {
        ProxyProtocol::Http | ProxyProtocol::Https => Ok(Some(proxy)),
        _ if address.parse().is_ok_and(|address| proxy.is_no_proxy(&address)) => Ok(None),
        _ => Err(wrong("names a SOCKS proxy, which Tefra cannot use")),
    }
}
