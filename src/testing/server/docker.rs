//! Programs in Docker containers.

use std::net::Ipv4Addr;

use testcontainers::bollard::models::PortBinding;
use testcontainers::runners::AsyncRunner;
use testcontainers::{GenericImage, ImageExt};

use super::{Place, Recipe, Server, Watchdog, free_ports};
use crate::{BoxError, failure};

pub(super) async fn start(recipe: &Recipe<'_>) -> Result<Server, String> {
    try_start(recipe).await.map_err(|error| format!("{:.200}", failure::clip(error)))
}

async fn try_start(recipe: &Recipe<'_>) -> Result<Server, BoxError> {
    // The same numbers inside and outside, so that a replica set's member has one address.
    let ports = free_ports(recipe.ports)?;
    let place =
        Place { directory: "/tmp".into(), host: Ipv4Addr::UNSPECIFIED, ports: ports.clone() };
    let mut image = GenericImage::new(recipe.docker_image.0, &recipe.docker_image.1);
    for port in &ports {
        image = image.with_exposed_port((*port).into());
    }
    let mut request =
        image.with_cmd((recipe.arguments)(&place)).with_host_config_modifier(move |host| {
            let on_loopback = |port: &u16| {
                let host_ip = Some(Ipv4Addr::LOCALHOST.to_string());
                (
                    format!("{port}/tcp"),
                    Some(vec![PortBinding { host_ip, host_port: Some(port.to_string()) }]),
                )
            };
            host.publish_all_ports = Some(false);
            host.port_bindings = Some(ports.iter().map(on_loopback).collect());
        });
    for (name, contents) in recipe.files {
        request = request.with_copy_to(format!("/tmp/{name}"), contents.as_bytes().to_vec());
    }
    let container = request.start().await?;
    let id = container.id().to_owned();
    let watchdog = Watchdog::of_container(&id)?;
    // Its own clean-up needs the runtime that started it, which a shared server outlives.
    std::mem::forget(container);
    Ok(Server { ports: place.ports, container: Some(id), _watchdog: watchdog })
}
