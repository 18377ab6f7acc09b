//! Calls to other services. Each one that a request makes gets what is left of its deadline.

use std::time::Duration;

use lastwords::{BoxError, Deadline};
use tonic::transport::Channel;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::Result;

const LONGEST_CALL: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Partners {
    url: String,
    http: reqwest::Client,
    warehouse: HealthClient<Channel>,
}

impl Partners {
    pub fn new(url: String) -> Result<Self, BoxError> {
        let warehouse = HealthClient::new(Channel::from_shared(url.clone())?.connect_lazy());
        Ok(Self { url, http: reqwest::Client::builder().timeout(LONGEST_CALL).build()?, warehouse })
    }

    pub async fn charge(&self, account: i64, deadline: Deadline) -> Result<()> {
        let charge = self.http.post(format!("{}/charges/{account}", self.url));
        charge.timeout(deadline.timeout(LONGEST_CALL)).send().await?.error_for_status()?;
        Ok(())
    }

    pub async fn quote(&self, carrier: u32, product: i64, deadline: Deadline) -> Result<String> {
        let quote = self.http.get(format!("{}/carriers/{carrier}/{product}", self.url));
        let response = quote.timeout(deadline.timeout(LONGEST_CALL)).send().await?;
        Ok(response.error_for_status()?.text().await?)
    }

    pub async fn check_warehouse(&self, deadline: Deadline) -> Result<()> {
        let mut request = tonic::Request::new(HealthCheckRequest { service: "warehouse".to_owned() });
        request.set_timeout(deadline.timeout(LONGEST_CALL));
        self.warehouse.clone().check(request).await?;
        Ok(())
    }

    pub async fn mail(&self, account: i64) -> Result<()> {
        self.http.post(format!("{}/mail/{account}", self.url)).send().await?.error_for_status()?;
        Ok(())
    }
}
