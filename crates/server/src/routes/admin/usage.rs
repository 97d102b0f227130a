//! `GET /admin/usage`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use pavio_ledger::{Usage, amount};

use super::Params;
use crate::app::App;
use crate::error::ApiError;

pub(super) async fn report(State(app): State<Arc<App>>, mut params: Params) -> Result<Json<Usage>, ApiError> {
    let gpu_price = params.take::<String>("gpu_price")?.map(|text| amount(&text)).transpose();
    let gpu_price = gpu_price.map_err(|error| ApiError::invalid("gpu_price", error))?;
    let api_price = params.take("api_price")?;
    let mut usage = app.governance.ledger.usage(&params.rest()?).await?;
    match (gpu_price, api_price) {
        (Some(gpu_price), Some(api_price)) => usage.compare(gpu_price, api_price),
        (Some(_), None) => return Err(ApiError::missing("api_price")),
        (None, Some(_)) => return Err(ApiError::missing("gpu_price")),
        (None, None) => {}
    }
    Ok(Json(usage))
}
