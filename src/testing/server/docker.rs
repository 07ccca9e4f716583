//! Programs in Docker containers.

use std::mem::ManuallyDrop;
use std::net::Ipv4Addr;

use testcontainers::bollard::models::PortBinding;
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerAsync, GenericImage, ImageExt};

use super::recipe::{Recipe, RunningServer, ServerLocation, failed, free_ports};
use super::watchdog::{Watchdog, tail};
use crate::common::failure;
use crate::{BoxError, Error};

/// What MongoDB asks for. Docker's own limit can be as low as 1,024.
const OPEN_FILES: i64 = 64_000;

/// A container that has been started, and whose program may not be ready yet.
pub(super) struct Container {
    /// It is never dropped, because its clean-up needs the runtime that started it, and a shared
    /// server outlives that runtime. The watchdog removes the container instead.
    handle: ManuallyDrop<ContainerAsync<GenericImage>>,
    server: RunningServer,
}

impl Container {
    pub async fn ready(self, recipe: &Recipe<'_>) -> Result<RunningServer, Error> {
        let Self { handle, server } = self;
        let has_ended = || async { !handle.is_running().await.unwrap_or(false) };
        if recipe.answers(&server.ports, has_ended).await {
            return Ok(server);
        }
        let mut log = handle.stdout_to_vec().await.unwrap_or_default();
        log.extend(handle.stderr_to_vec().await.unwrap_or_default());
        Err(failed(format!("`{}` did not start in Docker: {}", recipe.program, tail(&log))))
    }
}

pub(super) async fn start(recipe: &Recipe<'_>) -> Result<Container, String> {
    try_start(recipe).await.map_err(|error| format!("{:.200}", failure::clip(error)))
}

async fn try_start(recipe: &Recipe<'_>) -> Result<Container, BoxError> {
    // The ports have the same numbers inside and outside the container, so that a replica set's
    // member has one address.
    let ports = free_ports(recipe.ports)?;
    let location = ServerLocation {
        directory: "/tmp".into(),
        host: Ipv4Addr::UNSPECIFIED,
        ports: ports.clone(),
    };
    let mut image = GenericImage::new(recipe.docker_image.0, &recipe.docker_image.1);
    for port in &ports {
        image = image.with_exposed_port((*port).into());
    }
    let mut request =
        image.with_cmd((recipe.arguments)(&location)).with_host_config_modifier(move |host| {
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
    request = request.with_ulimit("nofile", OPEN_FILES, Some(OPEN_FILES));
    for (name, value) in recipe.environment {
        request = request.with_env_var(*name, *value);
    }
    for (name, contents) in recipe.files {
        request = request.with_copy_to(format!("/tmp/{name}"), contents.as_bytes().to_vec());
    }
    let container = request.start().await?;
    let id = container.id().to_owned();
    let watchdog = Watchdog::of_container(&id)?;
    let server = RunningServer { ports: location.ports, container: Some(id), _watchdog: watchdog };
    Ok(Container { handle: ManuallyDrop::new(container), server })
}
